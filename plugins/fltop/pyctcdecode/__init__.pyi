from . import alphabet as alphabet
from . import constants as constants
from . import decoder as decoder
from . import language_model as language_model
from .alphabet import Alphabet as Alphabet
from .decoder import BeamSearchDecoderCTC as BeamSearchDecoderCTC
from .decoder import build_ctcdecoder as build_ctcdecoder
from .language_model import LanguageModel as LanguageModel
