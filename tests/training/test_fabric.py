"""Mixed precision in the training loop."""

import torch

from depthfuse.training.fabric import launch_fabric


class DtypeRecorder(torch.nn.Linear):
    """Records the dtypes of its input and of its matrix product."""

    def forward(self, batch):
        product = super().forward(batch["depth_m"])
        self.dtypes = {"input": batch["depth_m"].dtype, "product": product.dtype}
        return product


def test_mixed_precision_autocasts_layers_and_not_the_batch(monkeypatch):
    monkeypatch.setattr("depthfuse.training.fabric.supports_bfloat16", lambda _: True)
    recorder = DtypeRecorder(1, 1)
    launch_fabric(torch.device("cpu")).setup(recorder)({"depth_m": torch.ones(1, 1)})
    assert recorder.dtypes == {"input": torch.float32, "product": torch.bfloat16}
