# Published chat templates, which live beside the repository, against jinja2.
. tests/support/check.sh
templates=${SHARED:-../shared}/data/templates
if ! python3 -c 'import jinja2' 2>/dev/null; then
    skip "chat templates" "jinja2 is missing"
    summary
    exit
fi

check "the outputs in jinja.json" python3 tests/external/check_templates.py
if [ -d "$templates" ]; then
    for path in "$templates"/*.jinja; do
        check "${path##*/}" python3 tests/external/check_templates.py "$INFER" "$path"
    done
else
    skip "published chat templates" "$templates is missing"
fi
summary
