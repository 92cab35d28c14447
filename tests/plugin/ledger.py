"""A dry engine whose workers note who wrote each slot of the cache, and check it at each read.

The workers know only what vLLM's would: the block tables and positions in the scheduler's output.
"""

import random
from collections import Counter

from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata, SupportsHMA
from vllm.v1.outputs import KVConnectorOutput

from bench.fair.dry_engine import BLOCK, DryEngine

PUBLIC = [9, 8, 7] * BLOCK
"""Three blocks that the tests declare public."""


class WrongRead(AssertionError):
    pass


class LateConnector(KVConnectorBase_V1, SupportsHMA):
    """Claims to have part of some prompts. The ledger's workers write those blocks a few steps later."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.rng = random.Random(0)
        self.offers, self.loads = {}, []

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        whole_blocks = (request.num_prompt_tokens - 1 - num_computed_tokens) // BLOCK
        if self.rng.random() < 0.1:
            return None, False  # still looking
        if whole_blocks < 1 or self.rng.random() < 0.5:
            return 0, False
        self.offers[request.request_id] = num_computed_tokens
        return self.rng.randint(1, whole_blocks) * BLOCK, True

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            start = self.offers.pop(request.request_id)
            self.loads.append((request.request_id, blocks.get_block_ids(), start, start + num_external_tokens))

    def build_connector_meta(self, scheduler_output):
        return type("Nothing", (KVConnectorMetadata,), {})()

    def request_finished_all_groups(self, request, block_ids):
        return False, None

    def start_load_kv(self, *args, **kwargs): ...
    def wait_for_layer_load(self, *args, **kwargs): ...
    def save_kv_layer(self, *args, **kwargs): ...
    def wait_for_save(self): ...


class LedgerEngine(DryEngine):
    def __init__(self, shape, rng, with_connector=False):
        fields = {}
        if with_connector:
            names = {"kv_connector": "LateConnector", "kv_connector_module_path": __name__}
            fields["kv_transfer_config"] = KVTransferConfig(kv_role="kv_consumer", **names)
        super().__init__(shape, is_fair=True, **fields)
        self.rng = rng
        self.slots = {}
        """By block and offset: the salt of the writer, the group, and a hash of the tokens up to there."""
        self.tables, self.contents, self.pending_loads = {}, {}, []
        self.seen = Counter()
        preempt = self.sharing._preempt
        self.sharing._preempt = lambda victim: (preempt(victim), self.seen.update(["our preemptions"]))

    def send(self, job, **fields):
        super().send(job, **fields)
        digest, content = 0, []
        for position in range(len(job.prompt) + job.max_tokens):
            digest = hash((digest, job.token_at(position)))
            is_public = position < len(PUBLIC) and job.prompt[: position + 1] == PUBLIC[: position + 1]
            content.append((job.request.cache_salt, digest, is_public and job.scope != "request"))
        self.contents[job.request.request_id] = content
        return job

    def execute(self, plan):
        starts = self._update_tables(plan)
        for request_id, start in starts.items():  # a layer writes for the whole batch before it attends
            self._write(request_id, self.tables[request_id], start, start + plan.num_scheduled_tokens[request_id])
        for request_id, start in starts.items():
            self._read(request_id, start, start + plan.num_scheduled_tokens[request_id])
        output = super().execute(plan)
        if self.scheduler.connector:
            output.kv_connector_output = KVConnectorOutput(finished_recving=self._finish_loads())
        return output

    def _update_tables(self, plan):
        assert not plan.preempted_req_ids & set(plan.num_scheduled_tokens)
        self.seen["preemptions"] += len(plan.preempted_req_ids)
        starts, cached = {}, plan.scheduled_cached_reqs
        for new in plan.scheduled_new_reqs:
            self.tables[new.req_id] = [list(group) for group in new.block_ids]
            starts[new.req_id] = new.num_computed_tokens
            self.seen["hits"] += new.num_computed_tokens > 0
        for request_id, groups, start in zip(
            cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True
        ):
            if request_id in getattr(cached, "resumed_req_ids", ()):
                self.tables[request_id] = [[] for _ in groups]
            for table, blocks in zip(self.tables[request_id], groups or (), strict=False):
                table += blocks
            starts[request_id] = start
        return starts

    def _write(self, request_id, tables, start, end):
        for group, table in enumerate(tables):
            for position in range(start, end):
                if block := table[position // BLOCK]:  # block 0 stands for one that the window has left behind
                    salt, digest, _ = self.contents[request_id][position]
                    self.slots[block, position % BLOCK] = (salt, group, digest)

    def _read(self, request_id, start, end):
        for group, table in enumerate(self.tables[request_id]):
            first = max(start - self.shape.window + 1, 0) if group else 0
            for position in range(first, end):
                salt, digest, is_public = self.contents[request_id][position]
                found = self.slots.get((table[position // BLOCK], position % BLOCK), (None, None, None))
                if found[1:] != (group, digest) or not (found[0] == salt or is_public):
                    raise WrongRead(f"Request {request_id} of {salt} read {found} at {position} in step {self.steps}")
                self.seen["public reads"] += found[0] != salt

    def _finish_loads(self):
        connector = self.scheduler.connector
        self.pending_loads += [(self.steps + self.rng.randint(0, 6), load) for load in connector.loads]
        connector.loads.clear()
        due = [load for step, load in self.pending_loads if step <= self.steps]
        self.pending_loads = [(step, load) for step, load in self.pending_loads if step > self.steps]
        for load in due:
            self._write(*load)
        self.seen["loads"] += len(due)
        return {request_id for request_id, *_ in due}
