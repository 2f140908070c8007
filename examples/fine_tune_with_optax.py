"""A Hugging Face model, fine-tuned by optax under jax.jit, and then used in PyTorch again.

It downloads MiniLM (90 MB), and teaches it to tell requests from complaints.
"""

import jax
import optax
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import dlbridge as dl

NAME = "sentence-transformers/all-MiniLM-L6-v2"
FORMS = [
    ["could you send me the {}?", "please get the {} ready", "I would like a new {}"],
    ["the {} is broken again", "my {} never arrived", "what a terrible {}"],
]


def sentences(tokenizer, things):
    rows = [
        (f.format(t), label) for label, forms in enumerate(FORMS) for f in forms for t in things
    ]
    texts, labels = zip(*rows, strict=True)
    batch = tokenizer(list(texts), padding=True, return_tensors="pt")
    return {**batch, "labels": torch.tensor(labels)}


def main():
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=len(FORMS))
    model.bert.embeddings.requires_grad_(False)  # frozen weights stay in the model

    apply, parameters, state = dl.as_function(
        model, "jax", stateful=True, training=True, integers="int64"
    )
    optimiser = optax.adamw(2e-4)

    def loss(parameters, state, key, batch):
        output, state = apply(parameters, state, key, **batch)
        return output.loss, state

    @jax.jit
    def train(parameters, state, moments, key, batch):
        gradient = jax.value_and_grad(loss, has_aux=True)
        (value, state), gradients = gradient(parameters, state, key, batch)
        updates, moments = optimiser.update(gradients, moments, parameters)
        return optax.apply_updates(parameters, updates), state, moments, value

    moments, batch = (
        optimiser.init(parameters),
        dl.to(sentences(tokenizer, ["lamp", "bill"]), "jax"),
    )
    for step, key in enumerate(jax.random.split(jax.random.key(0), 8)):
        parameters, state, moments, value = train(parameters, state, moments, key, batch)
        print(f"step {step}: loss {value:.3f}")

    model.load_state_dict(dl.to(parameters | state, "torch"), strict=False)
    batch = sentences(tokenizer, ["printer", "parcel", "ticket", "kettle"])
    accuracy = (model(**batch).logits.argmax(1) == batch["labels"]).float().mean()
    print(f"accuracy on other nouns, in PyTorch: {accuracy:.3f}")


if __name__ == "__main__":
    main()
