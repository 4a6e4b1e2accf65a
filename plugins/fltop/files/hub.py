"""Locating a Hugging Face model's files, in a local directory or on the hub."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partialmethod
from pathlib import Path
from typing import Any

from fltop.files.text import FilePath


def resolve_model_directory(model: FilePath, patterns: Iterable[str], **hub_options: Any) -> Path:
    """Return `model` if it is a directory. Otherwise download its files that match `patterns`.

    `hub_options` are passed to `huggingface_hub.snapshot_download`.
    """
    if Path(model).is_dir():
        return Path(model)
    try:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import tqdm
    except ModuleNotFoundError:
        raise ImportError(
            f"{model} is not a directory, and downloading it needs huggingface_hub, "
            "from the hub extra"
        ) from None

    class DelayedProgressBar(tqdm):  # Cached files show no progress bar.
        __init__ = partialmethod(tqdm.__init__, delay=2)

    # The hub warns if no file matches, and every model has a config.json.
    hub_options |= {"allow_patterns": ["config.json", *patterns], "tqdm_class": DelayedProgressBar}
    with explain_load_errors(model):
        return Path(snapshot_download(str(model), **hub_options))


@contextmanager
def explain_load_errors(model: FilePath) -> Iterator[None]:
    """Convert an error in the block to a ValueError that names `model` and the root cause."""
    try:
        yield
    except Exception as error:  # The hub, its HTTP clients, safetensors and pickle share no base.
        raise ValueError(f"cannot load the model {model}: {_explain_error(error)}") from error


def _explain_error(error: BaseException) -> str:
    """Return the most specific message among `error` and its causes, which wrappers often hide."""
    chain = [error]
    while cause := chain[-1].__cause__ or (
        None if chain[-1].__suppress_context__ else chain[-1].__context__
    ):
        if cause in chain:
            break
        chain.append(cause)
    for cause in reversed(chain):
        package, message = type(cause).__module__, " ".join(str(cause).split())
        if package.startswith("huggingface_hub"):
            return message
        # The hub wraps each error that has a response, so this one is from the connection.
        if package.startswith("httpx") and not hasattr(cause, "response"):
            return f"the download failed with {type(cause).__name__}: {message}"
    return summarize_error(error.__cause__ or error)


def summarize_error(error: BaseException) -> str:
    """Return the first sentence of `error`. The rest often recommends loading a model unsafely."""
    return str(error).strip().split("\n")[0].split(". ")[0].strip()
