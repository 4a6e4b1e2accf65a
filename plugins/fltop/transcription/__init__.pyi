from .live import AudioStream as AudioStream
from .live import AudioUpdate as AudioUpdate
from .transcriber import Transcriber as Transcriber
from .transcript import TimedLine as TimedLine
from .transcript import TimedWord as TimedWord
from .transcript import Transcript as Transcript

DEFAULT_MODEL: str
DEFAULT_WINDOW_SECONDS: float
DEFAULT_LATENCY_SECONDS: float
DEFAULT_ENDPOINT_SECONDS: float
DEFAULT_MAX_TURN_SECONDS: float
