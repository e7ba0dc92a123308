"""Examples and files built by hand, in forms that our own writer never makes."""

import struct

import numpy as np

from tfstream.tfrecord.codec import framing


def varint(value, width=1):
    value &= (1 << 64) - 1
    digits = [(value >> shift) & 0x7F for shift in range(0, max(value.bit_length(), 7 * width), 7)]
    return bytes([digit | 0x80 for digit in digits[:-1]] + digits[-1:])


def field(number, data, width=1):
    return varint(number << 3 | 2) + varint(len(data), width) + data


def ints(*values, packed=True):
    body = field(1, b"".join(map(varint, values))) if packed else b"".join(b"\x08" + varint(v) for v in values)
    return field(3, body if values else b"")


def floats(*values, packed=True):
    numbers = [struct.pack("<f", value) for value in values]
    body = field(1, b"".join(numbers)) if packed else b"".join(b"\x0d" + number for number in numbers)
    return field(2, body if values else b"")


def strings(*values):
    return field(1, b"".join(field(1, value) for value in values))


def entry(key, feature):
    return field(1, field(1, key.encode()) + field(2, feature))


def example(**features):
    return field(1, b"".join(entry(key, feature) for key, feature in features.items()))


def save(path, payloads):
    path.write_bytes(b"".join(map(framing.frame, payloads)))
    return path


def damaged(records, position, flip=1):
    data = np.array(records.data)
    data[position] ^= flip
    return framing.Records(data, records.sizes)
