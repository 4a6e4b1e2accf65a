from .alignment.words import Word as Word
from .decoder.decoder import Decoder as Decoder
from .decoder.graph_decoder import GraphDecoder as GraphDecoder
from .decoder.results import Hypothesis as Hypothesis
from .decoder.stream import GraphStream as GraphStream
from .decoder.stream import Stream as Stream
from .decoder.stream import Update as Update
from .pruning.masking import mask as mask
