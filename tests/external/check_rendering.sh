# How `infer serve` renders long histories and dates.
. tests/support/check.sh
export INFER PYTHONDONTWRITEBYTECODE=1

if command -v python3 >/dev/null; then
    for test in $(sed -n 's/^def \(test_[a-z_]*\).*/\1/p' tests/external/check_rendering.py); do
        check "$test" python3 tests/external/check_rendering.py "$test"
    done
else
    skip "the server's rendering" "python3 is missing"
fi
summary
