"""Any connector whose store both engines see, and that has written the KV before it replies."""

from pd_proxy.connectors.vllm import VllmConnector


class SharedStorage(VllmConnector):
    """Sends no parameters: the decoder finds the KV by the prompt."""

    finds_kv_by_content = has_store = store_may_ignore_salt = True
    kv_unit = 128  # the largest block size that vLLM uses by default
