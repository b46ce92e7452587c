# `infer chat` in a real terminal.
. tests/support/check.sh
export INFER PYTHONDONTWRITEBYTECODE=1

if ! command -v tmux >/dev/null; then
    skip 'the chat in a terminal' 'tmux is missing'
elif ! python3 -c 'import gguf' 2>/dev/null; then
    skip 'the chat in a terminal' "Python's gguf is missing"
else
    check 'the chat in a terminal' python3 tests/external/check_terminal.py
fi
summary
