"""Apple's Core ML."""

from dynshape._runtime.providers.spec import FolderOption, ProviderSpec

BUILT_IN = ProviderSpec("CoreMLExecutionProvider", own_cache=FolderOption("ModelCacheDirectory"))
