"""Lets OffloadingConnector start without a GPU. Engines load this; the tests do not.

Only the copying between device and host memory is replaced. The P2P tier is vLLM's own.
"""

import torch
from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.shared_offload_region import SharedOffloadRegion
from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec


class CopyWorker(OffloadingWorker):
    def __init__(self, kv_caches, region):
        caches = kv_caches.tensors
        self._region = region
        self._device = [c.tensor.view(torch.int8).view(-1, c.page_size_bytes) for c in caches]
        self._host = [region.create_next_worker_view(c.page_size_bytes) for c in caches]
        self._finished = []

    def submit_store(self, job_id, source, target):
        return self._copy(job_id, self._device, source, self._host, target)

    def submit_load(self, job_id, source, target):
        return self._copy(job_id, self._host, source, self._device, target)

    def get_finished(self):
        finished, self._finished = self._finished, []
        return finished

    def wait(self, job_ids):
        """Every copy has finished by the time it is submitted."""

    def shutdown(self):
        self._host = []
        self._region.cleanup()

    def _copy(self, job_id, from_layers, source, to_layers, target):
        for from_layer, to_layer in zip(from_layers, to_layers, strict=True):
            for from_block, to_block in zip(source.block_ids, target.block_ids, strict=True):
                to_layer[int(to_block)].copy_(from_layer[int(from_block)])
        self._finished.append(TransferResult(job_id, True))
        return True


class CpuTieringSpec(TieringOffloadingSpec):
    def get_worker(self, kv_caches):
        assert self.blocks_per_chunk == 1
        region = SharedOffloadRegion(
            engine_id=self._engine_id,
            num_chunks=self.num_chunks,
            rank=self.config.parallel.rank,
            kv_bytes_per_chunk=self.kv_bytes_per_chunk,
            cpu_page_size=self.cpu_page_size_per_worker,
        )
        return CopyWorker(kv_caches, region)
