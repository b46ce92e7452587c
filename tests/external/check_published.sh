# Published chat templates and vocabularies, which are not ours to ship. See README.md.
. tests/support/check.sh
templates=${SHARED:-../shared}/data/templates
vocabularies=${SHARED:-../shared}/data/vocab

# passes PROGRAM FOLDER. run.sh would take the program's closing line for this script's.
passes() {
    "$BUILD/tests/$1" "$2" >"$TMP/program.log" || { grep -v ' passed, ' "$TMP/program.log"; return 1; }
}

if [ -d "$templates" ]; then
    for program in test_prompts test_reply_parser test_grammar; do
        check "$program on published templates" passes $program "$templates"
    done
else
    skip "published chat templates" "$templates is missing"
fi

if [ -d "$vocabularies" ]; then
    check "published vocabularies" passes test_tokenizer "$vocabularies"
else
    skip "published vocabularies" "$vocabularies is missing"
fi
summary
