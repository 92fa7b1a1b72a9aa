"""The types of kernels' scalar arguments, as the text that Numba reads in a signature."""

boolean = "boolean"
int32 = "int32"
int64 = "int64"
uint64 = "uint64"
float32 = "float32"
float64 = "float64"


def tuple_of(item: str, length: int) -> str:
    return f"UniTuple({item}, {length})"
