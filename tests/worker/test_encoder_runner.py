import numpy as np
import torch
from transformers import AutoModelForSequenceClassification

from shardline.checkpoint.inventory import Inventory
from shardline.models.families import load_model_spec
from shardline.v1.worker_pb2 import NewRow, Step
from shardline.worker.collectives import Group
from shardline.worker.layers.encoder import EncoderModel
from shardline.worker.loading.weights import Weights
from shardline.worker.step.encoder_runner import EncoderRunner
from tests.kernels.cases import DEVICE, fused_ops
from tests.pooling import assert_near, save_encoder


def test_kernels_on_steps_that_are_padded_as_for_graphs(tmp_path):
    """The second step's padding holds the first's tokens."""
    reference = AutoModelForSequenceClassification.from_pretrained(save_encoder(tmp_path, "bert", 1, tokenizer=False))
    spec, weights = load_model_spec(tmp_path, {}), Weights(DEVICE, torch.float32, Inventory(tmp_path))
    model = EncoderModel(spec, spec.shards(1)[0], Group(), fused_ops(), weights)
    weights.load(lambda *_: None)
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    runner = EncoderRunner(model, spec, 4, 16, DEVICE)
    runner._buckets = [16]
    for prompts in ([([5, 6, 7, 8, 9, 10], 2), ([11], 0), ([12, 13, 14], 0)], [([20, 21], 1)]):
        rows = [NewRow(tokens=np.array(ids, np.int32).tobytes(), second_segment=second) for ids, second in prompts]
        result = runner.run(Step(new_rows=rows, rows=bytes(4 * len(rows)), repeat=1)).wait()
        types = [torch.tensor([[0 < second <= at for at in range(len(ids))]]).long() for ids, second in prompts]
        expected = [
            reference(torch.tensor([ids]), token_type_ids=own).logits.item()
            for (ids, _), own in zip(prompts, types, strict=True)
        ]
        assert_near(np.frombuffer(result.pooled, np.float32).tolist(), expected)
        assert result.tokens == bytes(4 * len(rows))
