"""Checks of the weights that a model was built with, so that results from different weights are never mixed."""

from viewgraph.backbones.registry import AZIMUTH_BACKBONES, STUDENT_TRUNK
from viewgraph.backbones.weights import FORMAT_1_DIGESTS, PRIOR_WEIGHTS, get_weights_digest, list_weights_names
from viewgraph.core.errors import UserError
from viewgraph.core.settings import Settings
from viewgraph.features.kinds import FEATURE_KINDS
from viewgraph.storage.model import Model

AZIMUTH_WEIGHTS = list_weights_names([*AZIMUTH_BACKBONES, PRIOR_WEIGHTS])


def list_feature_weights(kind: str, has_angles: bool) -> list[str]:
    """Return the sorted names of the weights on which an image's stored features depend."""
    feature_kind = FEATURE_KINDS[kind]
    azimuth_weights = AZIMUTH_WEIGHTS if has_angles else []
    return list_weights_names([*feature_kind.backbones, *feature_kind.package_weights, *azimuth_weights])


def list_model_weights(kind: str, angles: dict | None) -> list[str]:
    """Return the sorted names of the weights of a model whose manifest has these `angles`."""
    student_weights = [STUDENT_TRUNK] if angles and "student" in angles else []
    return list_weights_names([*list_feature_weights(kind, angles is not None), *student_weights])


def find_changed_weights(manifest: dict) -> list[str]:
    """Return the names of the weights whose digests in a model's `manifest` differ from this installation's."""
    stored_digests = manifest.get("weights", FORMAT_1_DIGESTS)
    names = list_model_weights(manifest["settings"]["features"]["kind"], manifest["angles"])
    return [name for name in names if stored_digests[name] != get_weights_digest(name)]


def require_same_weights(model: Model) -> None:
    if changed_names := find_changed_weights(model.manifest):
        raise UserError(f"{model.path} was built with other weights for {', '.join(changed_names)}. Run `build` again.")


def apply_model_features(settings: Settings, model: Model) -> Settings:
    """Return `settings` with `model`'s features.kind and features.padding. features.precision is unchanged."""
    require_same_weights(model)
    stored_features = model.manifest["settings"]["features"]
    features = settings.features.model_copy(update={name: stored_features[name] for name in ("kind", "padding")})
    return settings.model_copy(update={"features": features})
