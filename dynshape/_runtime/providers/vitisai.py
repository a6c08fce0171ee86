"""AMD's Vitis AI, for Ryzen AI. It comes with AMD's installer."""

from dynshape._runtime.providers.spec import FolderOption, Form, ProviderSpec

SPECS = (
    ProviderSpec(
        "VitisAIExecutionProvider",
        form=Form.CONTEXT,
        own_cache=FolderOption("cache_dir"),
        key_option="cache_key",
    ),
)
