"""A task of your own: the perplexity of DistilGPT-2 under flipped bits. It needs `pip install transformers`."""

import numpy as np
from scipy.special import log_softmax

import unscathed as us

TEXTS = [
    "The committee will meet again on Thursday to discuss the budget.",
    "Water boils at a lower temperature high in the mountains.",
    "She closed the book and turned off the light.",
    "A cosmic ray can flip a single bit in the memory of a computer, and nobody may ever notice.",
    "The train was late, so we walked.",
    "Most of the energy that reaches the ground comes from the sun.",
]
PADDING = -100


class Perplexity(us.Task):
    """e to the mean surprise at each next token. Sums add up over batches, so texts may differ in length."""

    name = "perplexity"
    greater_is_better = False
    bounds = (1, np.inf)
    change = "the likeliest next token differs anywhere in the text"

    def targets(self, batch, undamaged):
        return np.where(batch.inputs["attention_mask"], batch.inputs["input_ids"], PADDING)[:, 1:]

    def sample_scores(self, outputs, targets):
        surprise = -np.take_along_axis(log_softmax(outputs[:, :-1], axis=-1), targets.clip(0)[..., None], axis=-1)
        return np.where(targets == PADDING, 0, surprise[..., 0]).sum(axis=1, dtype=float)

    def sample_weights(self, targets):
        return (targets != PADDING).sum(axis=1)

    def overall(self, mean):
        return np.exp(mean)

    def answers(self, outputs):
        return outputs[:, :-1].argmax(axis=-1)

    def changed(self, answers, undamaged, targets):
        return ((answers != undamaged) & (targets != PADDING)).any(axis=1)


def main() -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.pad_token = tokenizer.eos_token
    batches = [tokenizer(TEXTS[at : at + 3], padding=True, return_tensors="pt") for at in range(0, len(TEXTS), 3)]
    model = us.from_torch(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"))
    result = us.sweep(model, batches, task=Perplexity(), fault="bit-flip", counts=[0, 1, 10, 100], trials=20)
    print(result.summary[["count", "score", "changed", "changed_low", "changed_high"]].to_string(index=False))
    print(result.chip_yield()[["count", "yield", "low", "high"]].to_string(index=False))


if __name__ == "__main__":
    main()
