"""The plain PyTorch loops that training is measured against. Nothing of ours is used here."""

from statistics import median
from time import perf_counter

import torch
import torch.nn.functional as F
from torch import nn

WARM_UP = 3
WIKITEXT2_WORDS = 33_278
WIKITEXT2_STEPS = 2984  # an epoch of 2,088,628 tokens, 20 x 35 at a time
CHARACTERS, CHARACTER_WIDTH, CHARACTER_LAYERS, CHARACTER_EMBEDDING = 63, 1024, 3, 200


def step_seconds(size, embedded, width, layers, tied, length, dropout, steps):
    """The median step of the classic recipe: SGD at 20, clipped, with the state carried on."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    embedding, decoder = nn.Embedding(size, embedded), nn.Linear(width, size)
    lstm = nn.LSTM(embedded, width, layers, dropout=dropout)
    nn.init.uniform_(embedding.weight, -0.1, 0.1)
    if tied:
        decoder.weight = embedding.weight
    model = nn.ModuleList([embedding, lstm, decoder]).to(device)
    zipf = 1 / torch.arange(1.0, size + 1)
    ids = torch.multinomial(zipf, (steps + WARM_UP) * (length + 1) * 20, replacement=True)
    state, seconds = None, []
    for window in ids.view(-1, length + 1, 20).to(device):
        start = perf_counter()
        model.zero_grad()
        top, state = lstm(F.dropout(embedding(window[:-1]), dropout), state)
        state = tuple(part.detach() for part in state)
        log_p = F.log_softmax(decoder(F.dropout(top, dropout)).flatten(0, 1), dim=1)
        loss = F.nll_loss(log_p, window[1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        for weight in model.parameters():
            weight.data.add_(weight.grad, alpha=-20)
        loss.item()
        seconds.append(perf_counter() - start)
    return median(seconds[WARM_UP:])


def word_step(steps):
    return step_seconds(WIKITEXT2_WORDS, 200, 200, 2, True, 35, 0.2, steps)


def character_step(steps):
    shape = (CHARACTERS, CHARACTER_EMBEDDING, CHARACTER_WIDTH, CHARACTER_LAYERS)
    return step_seconds(*shape, False, 100, 0.1, steps)
