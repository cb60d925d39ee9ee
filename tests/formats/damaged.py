"""Files with random damage."""

import numpy as np

import unscathed as us

EXTREMES = np.array([0, 1, -1, 255, 2**16, 2**24, 2**31 - 1, -(2**31), 0x7FC00000], "<i4")


def damaged(content, rng):
    content, place = bytearray(content), int(rng.integers(len(content) - 4))
    match rng.integers(8):
        case 0:
            del content[place:]
        case 1 | 2:
            content[place // 4 * 4 : place // 4 * 4 + 4] = rng.choice(EXTREMES).tobytes()
        case 3 | 4:
            content[place] = rng.integers(256)
        case _:
            for place in rng.integers(len(content), size=rng.integers(1, 4)):
                content[place] ^= 1 << int(rng.integers(8))
    return content


def read_or_refused(content, path, trials=60, seed=0):
    """Damage to a weight leaves a model that runs. Other damage must give an InputError, and only while loading."""
    rng, refused = np.random.default_rng(seed), 0
    for _ in range(trials):
        path.write_bytes(damaged(content, rng))
        try:
            model = us.load(path, inputs="codes")
        except us.InputError as error:
            assert str(error).startswith(str(path)) and len(str(error)) < 1000
            refused += 1
            continue
        source = model.network.graph.input
        codes = rng.integers(source.codes.low, source.codes.high + 1, (2, *source.shape))
        assert len(model.outputs(codes)) == 2
    assert 0 < refused < trials
