from .decoder import DecodableCtc as DecodableCtc
from .decoder import FasterDecoder as FasterDecoder
from .decoder import install as install
from .decoder import uninstall as uninstall
