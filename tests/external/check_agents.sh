# Codex CLI, Claude Code and two agent libraries against a scripted model. Each runs with the server
# in a network namespace that has only loopback. CODEX names the first one's program.
. tests/support/check.sh
export INFER CODEX PYTHONDONTWRITEBYTECODE=1
unset INFER_KEY LLAMA_API_KEY LLAMA_ARG_API_KEY_FILE

alone() { unshare -rn sh -c 'ip link set lo up && exec "$@"' sh "$@"; }
has_module() { python3 -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))' "$1"; }

# agent TEST WHAT_IS_MISSING COMMAND...: runs the test if the command finds what it needs.
agent() {
    test=$1 needed=$2
    shift 2
    if "$@"; then
        check "$test" alone python3 tests/external/check_agents.py "$test"
    else
        skip "$test" "$needed is missing"
    fi
}

if alone true 2>/dev/null && has_module gguf 2>/dev/null; then
    agent test_codex CODEX test -x "$CODEX"
    agent test_claude_code claude-agent-sdk has_module claude_agent_sdk
    agent test_openai_agents openai-agents has_module agents
    agent test_pydantic_ai pydantic-ai has_module pydantic_ai
else
    skip "the agents" "they need a network namespace, iproute2 and Python's gguf"
fi
summary
