"""Small random inputs, biased towards edge cases."""

import zlib

import numpy as np

INT32_MAX = 2**31 - 1
NOT_FINITE = [np.nan, np.inf, -np.inf]


def cast(values, dtype):
    """Return `astype` without a warning for overflow to infinity."""
    with np.errstate(over="ignore"):
        return np.asarray(values).astype(dtype)


class InputGenerator:
    """A seeded random generator. Each `purpose` has an independent stream."""

    def __init__(self, seed, purpose=""):
        self.rng = np.random.default_rng([seed, zlib.crc32(purpose.encode())])

    def choose(self, *options):
        return options[self.rng.integers(len(options))]

    def draw_boolean(self, probability):
        return bool(self.rng.random() < probability)

    def draw_integer(self, low, high):
        """Draw an integer from `low` to `high`, both included."""
        return int(self.rng.integers(low, high + 1))

    def draw_size(self, max_size=130):
        """Draw a row count: often 0, 1, or next to a multiple of a vector's width."""
        if self.draw_boolean(0.35):
            return min(max_size, self.choose(0, 0, 1, 2, 15, 16, 17, 31, 33, 64, 65))
        return self.draw_integer(max_size // 4, max_size)

    def draw_channel_count(self):
        return self.choose(0, 1, 1, 2, 3, 3, 4, 8, 16, 17, 32, 33, 64, 70, 130)

    def draw_axis_values(self, low, high):
        """Draw one number for all three axes, or one for each."""
        values = tuple(self.draw_integer(low, high) for _ in range(3))
        return values[0] if self.draw_boolean(0.3) else values

    def draw_float_type(self):
        return self.choose(np.float32, np.float32, np.float32, np.float64, np.float64, np.float16)

    def draw_second_dtype(self, dtype):
        """Draw the dtype of a second tensor, which sometimes needs promotion."""
        return self.draw_float_type() if self.draw_boolean(0.15) else dtype

    def overwrite_entries(self, array, values, fraction=0.05):
        """Overwrite about `fraction` of the entries with some of `values`."""
        is_selected = self.rng.random(array.shape) < fraction
        array[is_selected] = self.rng.choice(values, is_selected.sum())
        return array

    def draw_features(self, shape, dtype=None, *, finite=False):
        """Draw normal values, negative values, or so few levels that every maximum is a tie."""
        values = self.choose(
            self.rng.normal(0, 3, shape),
            self.rng.normal(0, 3, shape),
            -self.rng.uniform(1, 9, shape),
            self.rng.integers(-2, 2, shape).astype(float),
        )
        if dtype is None and self.draw_boolean(0.05):
            return values.astype(np.int16)
        if not finite and self.draw_boolean(0.3):
            self.overwrite_entries(values, self.choose(NOT_FINITE, [np.nan], [-np.inf]), 0.1)
        return cast(values, dtype or self.draw_float_type())

    def draw_group_index(self, shape, count):
        """Draw indices below `count`: random, sorted or mostly equal, sometimes with -1."""
        if not count:
            return np.full(shape, -1)
        scattered = self.rng.integers(count, size=shape)
        index = self.choose(
            scattered,
            scattered,
            np.sort(scattered, axis=None).reshape(shape),
            np.where(self.rng.random(shape) < 0.9, count - 1, scattered),
        )
        return self.overwrite_entries(index, [-1], self.choose(0, 0, 0.2, 0.9))

    def draw_offsets(self, points, sample_count):
        """Draw a `ptr` for `sample_count` samples, some of them empty."""
        cuts = self.rng.choice(
            [0, points, *self.rng.integers(points + 1, size=sample_count)], sample_count
        )
        return np.array([0, *np.sort(cuts[1:]), points])

    def draw_cloud(self, count, dims, dtype):
        """Draw points, and return them with their typical spacing."""
        rng, shape = self.rng, (count, dims)
        points = self.choose(
            rng.integers(-3, 4, shape).astype(float),
            rng.integers(-3, 4, shape).astype(float),
            rng.normal(0, 2, shape),
            rng.normal(0, 1, shape) * rng.choice([0.01, 1, 30], (count, 1)),
            rng.normal(0, 2, (5, dims))[rng.integers(5, size=count)],
            rng.integers(-20, 20, (count, 1)) * rng.integers(-1, 2, dims).astype(float),
        )
        step, origin = self.choose((1, 0), (1, 0), (0.1, 0), (0.25, -1000))
        if dtype != np.float16 and self.draw_boolean(0.3):
            # Map coordinates, then squares that underflow, and squares that overflow.
            tiny, huge = (1e-22, 5e18) if dtype == np.float32 else (1e-161, 3e153)
            step, origin = self.choose((0.5, 5e6), (1e9, 0), (tiny, 0), (huge, 0))
        return self.add_outliers(cast(points * step + origin, dtype)), step

    def add_outliers(self, points):
        """Sometimes overwrite coordinates with huge or non-finite values."""
        largest = float(np.finfo(points.dtype).max)
        if self.draw_boolean(0.25):
            self.overwrite_entries(
                points, [largest, -largest, largest**0.4, -(largest**0.25)], 0.02
            )
        return (
            self.overwrite_entries(points, NOT_FINITE, 0.03) if self.draw_boolean(0.3) else points
        )

    def draw_boxes(self, count):
        """Draw overlapping float64 boxes [count,7], half of the time on a lattice."""
        rng = self.rng
        if self.draw_boolean(0.5):
            centres, sizes = rng.integers(-2, 3, (count, 3)), rng.integers(1, 7, (count, 3))
            yaw = rng.choice([0, 0, 0, np.pi / 2, -np.pi / 2, np.pi, np.pi / 4], count)
        else:
            centres, sizes = rng.normal(0, 2, (count, 3)), rng.uniform(0.3, 6, (count, 3))
            yaw = rng.uniform(-7, 7, count)
        boxes = np.column_stack([centres, self.overwrite_entries(sizes, [0]), yaw])
        return boxes[rng.integers(count, size=count)] if count and self.draw_boolean(0.3) else boxes

    def draw_scene(self, boxes, points):
        """Draw boxes, and points in and around them, many on a face or a cell boundary."""
        rng, dtype = self.rng, self.draw_float_type()
        boxes, cloud = self.draw_boxes(boxes), rng.normal(0, 3, (points, 3))
        if len(boxes):
            owner_boxes = boxes[rng.integers(len(boxes), size=points)]
            fraction = np.where(
                rng.random((points, 3)) < 0.5,
                rng.integers(0, 13, (points, 3)) / 12,
                rng.uniform(-0.2, 1.2, (points, 3)),
            )
            along, across, up = ((fraction - [0.5, 0.5, 0]) * owner_boxes[:, 3:6]).T
            cos, sin = np.cos(owner_boxes[:, 6]), np.sin(owner_boxes[:, 6])
            rotated = [along * cos - across * sin, along * sin + across * cos, up]
            cloud = owner_boxes[:, :3] + np.column_stack(rotated)
        if dtype != np.float16:
            origin, scale = self.choose((0, 1), (0, 1), (0, 1), (4e5, 1), (0, 1e20), (0, 1e-20))
            cloud, boxes[:, :3] = cloud + origin, boxes[:, :3] + origin
            cloud, boxes[:, :6] = cloud * scale, boxes[:, :6] * scale
        if self.draw_boolean(0.2):
            boxes = np.column_stack([boxes, np.full((len(boxes), 2), np.nan)])  # Unknown velocity.
        return boxes.astype(self.choose(dtype, np.float64)), self.add_outliers(cast(cloud, dtype))

    def draw_index_type(self, index):
        """Draw an integer type that holds the values of `index`."""
        low, high = int(index.min(initial=0)), int(index.max(initial=0))
        types = [np.int32] * 3 + [np.int64] * 3 + [np.int8, np.int16, np.uint8, np.uint64]
        return self.choose(*[t for t in types if np.iinfo(t).min <= low <= high <= np.iinfo(t).max])

    def draw_layout(self, array):
        return self.choose(np.array, np.array, np.array, *LAYOUTS)(array)


def make_read_only(array):
    array = np.array(array, order="C")
    array.flags.writeable = False
    return array


def make_strided(array):
    return np.stack([array, np.ones_like(array)], axis=-1)[..., 0]


def make_reversed(array):
    return np.flip(np.flip(array).copy()) if array.ndim else array


def make_column_major(array):
    return np.array(array, order="F")


def swap_bytes(array):
    return array.astype(array.dtype.newbyteorder())


def make_misaligned(array):
    return np.frombuffer(b"." + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


LAYOUTS = [
    make_read_only,
    make_strided,
    make_reversed,
    make_column_major,
    swap_bytes,
    make_misaligned,
]
