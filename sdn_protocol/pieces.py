"""The size of the pieces in which sites pass a transfer on, which the server and planner share."""

#: Each hop of a tree adds one piece's time, so a small transfer is cut into this many.
FEW_PIECES = 64
#: Each piece costs a hash and a gRPC message, so past this many they grow.
MANY_PIECES = 1024
LEAST_BYTES, USUAL_BYTES, MOST_BYTES = 4 * 2**10, 32 * 2**10, 256 * 2**10


def piece_bytes(transfer_bytes: float) -> float:
    """The bytes of one piece, on the wire."""
    wanted = min(transfer_bytes / FEW_PIECES, max(USUAL_BYTES, transfer_bytes / MANY_PIECES))
    return min(max(wanted, LEAST_BYTES), MOST_BYTES)
