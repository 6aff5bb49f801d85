"""The soak's models, and what transformers answers with them."""

import random
import sys
from pathlib import Path

import torch
from soak_clients import OUTPUT_TOKENS
from transformers import AutoModelForCausalLM, DynamicCache
from transformers.utils.logging import disable_progress_bar

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.checkpoints import save_checkpoint

CONVERSATIONS, TURNS = 12, 6
# Two logits that are closer than this may change places with the batch.
LEAST_MARGIN = 1e-3


def save_models(folder, names):
    """They differ only in their weights, so one's pages would fit the other, and give a wrong answer."""
    torch.set_num_threads(1)
    disable_progress_bar()
    for seed, name in enumerate(names):
        save_checkpoint(folder / name, "qwen3", seed)


@torch.inference_mode()
def conversations(folder):
    """Each turn as its prompt, and the tokens of its answer that are beyond doubt. Every model is asked the same."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    generator = random.Random(0)
    system = generator.choices(range(256), k=100)
    for _ in range(CONVERSATIONS):
        history, turns = list(system), []
        for _ in range(TURNS):
            history += generator.choices(range(256), k=generator.choice((5, 20, 40, 200)))
            prompt, margins = list(history), []
            cache = DynamicCache()
            for _ in range(OUTPUT_TOKENS):
                unseen = torch.tensor([history[cache.get_seq_length() :]])
                best = model(unseen, cache=cache, logits_to_keep=1).logits[0, -1].topk(2)
                history.append(int(best.indices[0]))
                margins.append(float(best.values[0] - best.values[1]))
            sure = next((index for index, each in enumerate(margins) if each < LEAST_MARGIN), OUTPUT_TOKENS)
            turns.append((prompt, history[len(prompt) :][:sure]))
        yield turns
