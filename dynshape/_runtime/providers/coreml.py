"""Apple's Core ML."""

from dynshape._runtime.providers.spec import DIGITS, FolderOption, ProviderSpec

SPECS = (
    ProviderSpec(
        "CoreMLExecutionProvider", booleans=DIGITS, own_cache=FolderOption("ModelCacheDirectory")
    ),
)
