"""Colored point clouds in the binary PLY format."""

import numpy as np

COORDINATE_NAMES = ("x", "y", "z")
CHANNEL_NAMES = ("red", "green", "blue")
VERTEX_DTYPE = np.dtype([(name, "<f4") for name in COORDINATE_NAMES] + [(name, "u1") for name in CHANNEL_NAMES])
HEADER_END = "end_header\n"


def encode_ply(positions: np.ndarray, colors: np.ndarray) -> bytes:
    """Return a PLY file of the points with `positions` (points, 3) and RGB `colors` (points, 3) uint8."""
    header_lines = [
        "ply",
        "format binary_little_endian 1.0",
        f"element vertex {len(positions)}",
        *(f"property float {name}" for name in COORDINATE_NAMES),
        *(f"property uchar {name}" for name in CHANNEL_NAMES),
        HEADER_END,
    ]
    vertices = np.rec.fromarrays([*positions.T, *colors.T], dtype=VERTEX_DTYPE)
    return "\n".join(header_lines).encode() + vertices.tobytes()


def decode_ply(content: bytes) -> np.ndarray:
    """Return the vertices of a file from `encode_ply`, as an array of `VERTEX_DTYPE`. It reads no other PLY layout."""
    return np.frombuffer(content.partition(HEADER_END.encode())[2], VERTEX_DTYPE)
