"""A reference TFOM that follows Zheng, Daoudi and Jedynak literally, one message at a time."""

import numpy as np


def compute_colour_bin(pixel):
    red, green, blue = map(int, pixel)
    axes = (red + 2 * green + blue) // 32, (red - green + 18) // 4, (green - blue + 46) // 4
    return np.ravel_multi_index(np.clip(axes, 0, 31), (32, 32, 32))


def compute_gradient_bin(pixel, neighbour):
    bins = (neighbour.astype(int) - pixel + 2) // 4 + 16
    return np.ravel_multi_index(np.clip(bins, 1, 31), (32, 32, 32))


def compute_skin_odds(pixels, colours, pairs, depth):
    sites = list(np.ndindex(pixels.shape[:2]))
    neighbours = {
        (y, x): [t for t in ((y - 1, x), (y + 1, x), (y, x - 1), (y, x + 1)) if t in sites]
        for y, x in sites
    }
    phi = {s: np.array([1.0, colours[compute_colour_bin(pixels[s])]]) for s in sites}

    def get_pair_term(s, t):
        """Return ψ by the labels of `s` and `t`. The table is for rightward and downward edges."""
        if t < s:
            return get_pair_term(t, s).T
        return np.append(1.0, pairs[compute_gradient_bin(pixels[s], pixels[t])]).reshape(2, 2)

    psi = {(s, t): get_pair_term(s, t) for s in sites for t in neighbours[s]}
    messages = {edge: np.ones(2) for edge in psi}

    def compute_message(t, s):  # equation 12
        others = np.prod([messages[u, t] for u in neighbours[t] if u != s], axis=0)
        unnormalized = psi[s, t] @ (phi[t] * others)
        return unnormalized / unnormalized.sum()

    for _ in range(depth):
        messages = {(t, s): compute_message(t, s) for t, s in messages}
    # Equation 13.
    beliefs = [phi[s] * np.prod([messages[t, s] for t in neighbours[s]], axis=0) for s in sites]
    return np.reshape([skin / non_skin for non_skin, skin in beliefs], pixels.shape[:2])
