"""Which sites a fault hits. Everything here is a pure function of a 64-bit key, callable from Numba."""

import numpy as np
from numba import njit

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
# Above this rate a mask is quicker to draw and to apply than a list of indices.
_DENSE_RATE = 0.02
_ALWAYS_DENSE = 512
_FEW = 64
_ROOT_HALF = int(np.float64(0.5**0.5).view(np.int64))
_LN_2 = float(np.log(2.0))


@njit(cache=True, nogil=True, inline="always")
def keyed(key: np.uint64, counter: int) -> np.uint64:
    """The `counter`-th 64 random bits of the stream `key` (SplitMix64)."""
    bits = np.uint64(key) + (np.uint64(counter) + np.uint64(1)) * _GOLDEN
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@njit(cache=True, nogil=True, inline="always")
def uniform(key: np.uint64, counter: int) -> float:
    """The `counter`-th number in [0, 1) of the stream `key`."""
    return float(np.int64(keyed(key, counter) >> np.uint64(11))) * 2.0**-53


def subkey(key: int, counter: int) -> np.uint64:
    return np.uint64(keyed(np.uint64(key), counter))


@njit(cache=True, nogil=True)
def uniform_table(key: np.uint64, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Numbers in [0, 1), shape (rows, columns), each fixed by the key, its row's id and its column's."""
    table = np.empty((len(rows), len(columns)))
    for row in range(len(rows)):
        row_key = keyed(key, rows[row])
        for column in range(len(columns)):
            table[row, column] = uniform(row_key, columns[column])
    return table


def uniform_at(key: int, index: np.ndarray) -> np.ndarray:
    """One number in [0, 1) for each site in `index`."""
    return uniform_table(np.uint64(key), np.zeros(1, np.int64), index)[0]


@njit(cache=True, nogil=True)
def split_mask(key: np.uint64, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The marked sites for which `uniform_at` is at least a half, and the others."""
    upper, lower, row_key = np.empty_like(mask), np.empty_like(mask), keyed(key, 0)
    for site in range(len(mask)):
        heads = keyed(row_key, site) >= np.uint64(2**63)
        upper[site], lower[site] = mask[site] & heads, mask[site] & ~heads
    return upper, lower


@njit(cache=True, nogil=True)
def exact_count(key: np.uint64, size: int, rate: float) -> int:
    """floor or ceil of rate × size, with that product as the mean."""
    return min(size, int(np.floor(rate * size + uniform(key, 0))))


@njit(cache=True, nogil=True)
def fill_mask(mask: np.ndarray, key: np.uint64, rate: float, exact: bool) -> int:
    """Mark each site with probability `rate`, or an exact share of them. Returns how many are marked."""
    size = len(mask)
    half = size // 2
    coins, cut, low = keyed(key, 1), np.uint64(rate * 2.0**32), np.uint64(2**32 - 1)
    front, back = mask[:half], mask[half:]
    for site in range(half):
        bits = keyed(coins, site)
        front[site] = (bits & low) < cut
        back[site] = (bits >> np.uint64(32)) < cut
    if size % 2:
        mask[size - 1] = (keyed(coins, half) & low) < cut
    return _settle_count(mask, key, rate, exact)


@njit(cache=True, nogil=True)
def fill_mask_by_id(mask: np.ndarray, ids: np.ndarray, key: np.uint64, rate: float, exact: bool) -> int:
    """`fill_mask`, with each site's coin fixed by its id, so that networks that share sites lose mostly the same."""
    coins = keyed(key, 1)
    for site in range(len(mask)):
        mask[site] = uniform(coins, ids[site]) < rate
    return _settle_count(mask, key, rate, exact)


@njit(cache=True, nogil=True)
def _settle_count(mask: np.ndarray, key: np.uint64, rate: float, exact: bool) -> int:
    """Bring independent marks to an exact share of the sites, if asked to. Returns how many are marked."""
    marked = 0
    for site in range(len(mask)):
        marked += mask[site]
    return _toggle(mask, key, marked, exact_count(key, len(mask), rate)) if exact else marked


@njit(cache=True, nogil=True)
def _toggle(mask: np.ndarray, key: np.uint64, marked: int, wanted: int) -> int:
    """Toggle uniformly chosen sites until `wanted` are marked, which keeps every such subset equally likely."""
    picks, tries = keyed(key, 2), 0
    while marked != wanted:
        site = int(uniform(picks, tries) * len(mask))
        tries += 1
        if mask[site] == (marked > wanted):
            mask[site] = marked < wanted
            marked += 1 if marked < wanted else -1
    return marked


@njit(cache=True, nogil=True, error_model="numpy")
def _fill_gaps(gaps: np.ndarray, key: np.uint64, first: int, scale: float) -> None:
    """1 + floor(scale · ln u) for uniform u. The logarithm is spelled out as a series, which vectorises."""
    for place in range(len(gaps)):
        gaps[place] = 1.0 - uniform(key, first + place)
    words = gaps.view(np.int64)
    for place in range(len(gaps)):
        # u = m · 2^exponent, with m between √½ and √2.
        exponent = (words[place] - _ROOT_HALF) >> 52
        m = np.int64(words[place] - (exponent << 52)).view(np.float64)
        z = (m - 1.0) / (m + 1.0)
        series = 0.0
        for odd in range(19, 0, -2):
            series = series * (z * z) + 2.0 / odd
        words[place] = np.float64(1.0 + np.floor((z * series + exponent * _LN_2) * scale)).view(np.int64)


@njit(cache=True, nogil=True)
def _independent(key: np.uint64, size: int, rate: float) -> np.ndarray:
    """Sites that fail independently, ascending, found by drawing the gaps between them."""
    found = np.empty(int(rate * size + 4 * np.sqrt(rate * size)) + 16, np.int64)
    scale = 1.0 / np.log1p(-rate)
    count, site, gaps = 0, -1.0, np.empty(min(len(found), 1024))
    while True:
        _fill_gaps(gaps, key, count, scale)
        if count + len(gaps) > len(found):
            found = np.concatenate((found, found[: len(gaps)]))
        for gap in gaps:
            site += gap
            if not site < size:
                return found[:count]
            found[count] = int(site)
            count += 1


@njit(cache=True, nogil=True)
def _exactly(key: np.uint64, size: int, rate: float, count: int) -> np.ndarray:
    """`count` sites or, if that is 0, an exact share of them, ascending: draw a few too many, then thin them."""
    wanted = count if count else exact_count(key, size, rate)
    found, attempt = np.empty(0, np.int64), 0
    while len(found) < wanted:
        attempt += 1
        found = _independent(keyed(key, 2 * attempt), size, (wanted + 2 * np.sqrt(wanted)) / size)
    thinning, kept = keyed(key, 1), 0
    for place in range(len(found)):
        if uniform(thinning, place) * (len(found) - place) < wanted - kept:
            found[kept] = found[place]
            kept += 1
    return found[:kept]


@njit(cache=True, nogil=True)
def sparse_sample(key: np.uint64, size: int, rate: float, exact: bool, count: int) -> np.ndarray:
    """`sample` for kernels, always as ascending indices. A `count` of 0 stands for none."""
    wanted = (count if count else exact_count(key, size, rate)) if exact else -1
    if 0 <= wanted <= _FEW:
        found, picks = np.empty(wanted, np.int64), keyed(key, 1)
        # Floyd's method: each further site is drawn from a range one longer, whose last stands in for a repeat.
        for place in range(wanted):
            top = size - wanted + place
            site = int(uniform(picks, place) * (top + 1))
            at = int(np.searchsorted(found[:place], site))
            if at < place and found[at] == site:
                site, at = top, place
            for later in range(place, at, -1):
                found[later] = found[later - 1]
            found[at] = site
        return found
    if rate < _DENSE_RATE and size > _ALWAYS_DENSE:
        return _exactly(key, size, rate, wanted) if exact else _independent(key, size, rate)
    mask = np.empty(size, np.bool_)
    marked = fill_mask(mask, key, rate, False)
    if exact:
        _toggle(mask, key, marked, wanted)
    return np.flatnonzero(mask)


@njit(cache=True, nogil=True)
def by_word(hits: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gather ascending bit sites into the words that hold them, and a mask of the hit bits for each."""
    words, masks = np.empty(len(hits), np.int64), np.zeros(len(hits), np.uint64)
    count, last, bits = 0, -1, len(positions)
    # A division, or a branch on whether the word is new, would cost more than all the rest.
    shift = int(np.log2(bits)) if bits & (bits - 1) == 0 else -1
    for hit in hits:
        word = hit >> shift if shift >= 0 else hit // bits
        count += word != last
        words[count - 1] = last = word
        masks[count - 1] |= np.uint64(1) << np.uint64(positions[hit - word * bits])
    return words[:count], masks[:count]


def sample(key: np.uint64, size: int, rate: float, exact: bool, count: int | None = None) -> np.ndarray:
    """Distinct sites out of `size`: ascending indices where they are few, otherwise a mask.

    Each is hit with probability `rate`. If `exact`, their number is `count` or, without one, floor or ceil of
    rate × size.
    """
    if rate == 0:
        return np.empty(0, np.int64)
    if rate < _DENSE_RATE and size > _ALWAYS_DENSE:
        return _exactly(key, size, rate, count or 0) if exact else _independent(key, size, rate)
    mask = np.empty(size, np.bool_)
    if count:
        _toggle(mask, key, fill_mask(mask, key, rate, False), count)
    else:
        fill_mask(mask, key, rate, exact)
    return mask


def as_indices(index: np.ndarray) -> np.ndarray:
    # Torch would take positions of type uint8 for a mask, and refuses a reversed view.
    return np.flatnonzero(index) if index.dtype == np.bool_ else np.ascontiguousarray(index, np.int64)


def count_of(index: np.ndarray) -> int:
    return int(np.count_nonzero(index)) if index.dtype == np.bool_ else len(index)


def part_of(index: np.ndarray, start: int, stop: int) -> np.ndarray:
    """The sites from `start` to `stop`, numbered from `start`."""
    if index.dtype == np.bool_:
        return index[start:stop]
    return index[index.searchsorted(start) : index.searchsorted(stop)] - start
