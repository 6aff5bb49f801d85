"""A forward pass and the choice of its tokens, as a runner."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from warmturn.worker.model.sampling import choose, sample
from warmturn.worker.runner import Sampled, Work


class TorchRunner:
    """`forward` gives next-token logits for each work. For a batch that follows, it is also given the token ids."""

    def __init__(
        self, forward: Callable[..., Tensor], is_one_launch: Callable[[Sequence[Work]], bool] = lambda _: False
    ) -> None:
        self.forward = forward
        self.is_one_launch = is_one_launch
        self._chosen: Tensor | None = None

    def can_be_followed(self, batch: Sequence[Work]) -> bool:
        return self.is_one_launch(batch) and all(work.sampling and work.sampling.is_plain for work in batch)

    @torch.inference_mode()
    def begin(self, batch: Sequence[Work]) -> Callable[[], list[Sampled]]:
        """A graph is launched at once. The step thread would first wait for the last tokens to be streamed."""
        if not self.is_one_launch(batch):
            return partial(self.run, batch)
        logits = self.forward(batch, self._chosen) if batch[0].follows else self.forward(batch)
        if not self.can_be_followed(batch):
            return partial(sample, logits, batch)
        self._chosen = choose(logits, batch)
        on_host = self._chosen.to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream(logits.device).record_event() if logits.is_cuda else None
        return partial(_tokens_after, copied, on_host)

    @torch.inference_mode()
    def run(self, batch: Sequence[Work]) -> list[Sampled]:
        return sample(self.forward(batch), batch)


def _tokens_after(copied: torch.Event | torch.cuda.Event | None, token_ids: Tensor) -> list[Sampled]:
    if copied:
        copied.synchronize()
    return list(map(Sampled, token_ids.tolist()))
