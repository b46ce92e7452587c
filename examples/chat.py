"""Chats with a model through libinfer.so: a reply for each line of the input.

Usage: python3 chat.py MODEL [SETTINGS], with settings such as '{"temperature": 0}'.
"""

import ctypes
import os
import sys

TEXT = 2  # INFER_CHAT_TEXT


class Error(ctypes.Structure):  # infer_error
    _fields_ = [("code", ctypes.c_int), ("message", ctypes.c_char * 1024)]


if len(sys.argv) not in (2, 3):
    print(__doc__, file=sys.stderr)
    sys.exit(2)

lib = ctypes.CDLL("libinfer.so")
lib.infer_model_load.restype = lib.infer_chat_new.restype = ctypes.c_void_p
lib.infer_chat_configure.restype = lib.infer_chat_add.restype = ctypes.c_bool
lib.infer_chat_text.restype = ctypes.c_char_p


def call(function, *arguments):
    """Calls a function whose last parameter is an infer_error, and exits if it fails."""
    error = Error()
    result = function(*arguments, ctypes.byref(error))
    if error.code:
        sys.exit(error.message.decode(errors="replace"))
    return result


# Without c_void_p, ctypes would pass a handle as a 32-bit int.
model = ctypes.c_void_p(call(lib.infer_model_load, os.fsencode(sys.argv[1]), None))
chat = ctypes.c_void_p(call(lib.infer_chat_new, model, None))
if len(sys.argv) == 3:
    call(lib.infer_chat_configure, chat, sys.argv[2].encode())

sys.stdin.reconfigure(encoding="utf-8-sig", errors="replace")
for line in filter(None, map(str.strip, sys.stdin)):
    call(lib.infer_chat_add, chat, b"user", line.encode())
    while (event := call(lib.infer_chat_next, chat)) > 0:
        if event == TEXT:
            print(lib.infer_chat_text(chat, None).decode(errors="replace"), end="", flush=True)
    print()

lib.infer_chat_free(chat)
lib.infer_model_free(model)
