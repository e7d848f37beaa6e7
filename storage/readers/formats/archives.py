"""Which of a file's named arrays are the features, and which the labels."""

from shardscore.errors import InputError
from shardscore.storage.readers.formats.arrays import Archive
from shardscore.storage.readers.source import Request

_FEATURE_NAMES = ("features", "images", "image", "embeddings", "embedding", "data", "arr_0")
_LABEL_NAMES = ("labels", "label", "targets", "target", "arr_1")


def feature_key(name: str, archive: Archive, request: Request) -> str:
    if "" in archive:
        return ""
    if request.features:
        found = _matching(archive, request.features, request.role)
    else:
        labels = ("y", *_LABEL_NAMES)
        found = (
            _matching(archive, ("x",), request.role)
            or _matching(archive, (*_FEATURE_NAMES, request.role), request.role)
            or [key for key in archive if not _matching({key: archive[key]}, labels, request.role)]
        )
    return _only(name, archive, found, "features", "--features")


def label_key(name: str, archive: Archive, request: Request, *, labels_only: bool) -> str | None:
    """The key of the labels, if any. A file of `labels_only` must have them."""
    found = _matching(archive, (request.label,), request.role) if request.label else []
    # A test set may call its labels otherwise than a training table does.
    if not found and (not request.label or request.role == "test" or labels_only):
        found = _matching(archive, ("y",), request.role)
        found = found or _matching(archive, _LABEL_NAMES, request.role)
    if not found and labels_only:
        found = list(archive)
    needed = request.role == "train" and not request.labels_optional and len(archive) > 1
    if not (found or needed or labels_only):
        return None
    options = "--label" if labels_only else "--label, or give a file with --train-labels"
    return _only(name, archive, found, "labels", options)


def _matching(archive: Archive, stems: tuple[str, ...], role: str) -> list[str]:
    """The keys such as `x_train` and `train/x`, or else those such as `x`, in any letter case."""
    if len(stems) == 1 and stems[0] in archive and stems[0].lower() not in ("x", "y"):
        return [stems[0]]
    plain = {stem.lower().replace("/", "_") for stem in stems}
    of_role = {key for stem in plain for key in (f"{stem}_{role}", f"{role}_{stem}")}
    spelled = {key: key.lower().replace("/", "_") for key in archive}
    found = [key for key in archive if spelled[key] in of_role]
    return found or [key for key in archive if spelled[key] in plain]


def _only(name: str, archive: Archive, found: list[str], what: str, option: str) -> str:
    if len(found) != 1:
        raise InputError(
            f"{name} holds the arrays {', '.join(list(archive)[:20]) or '(none)'}. "
            f"Name the one with the {what} with {option}."
        )
    return found[0]
