"""A user's step of a recipe."""


def posterize(pixels, bits):
    return pixels >> (8 - bits) << (8 - bits)
