// main.c: build/infer. Picks the command, and turns its outcome into an exit status.
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/gpu.h"
#include "cli/scheduling.h"
#include "common/disk.h"
#include "platform/platform.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { EXIT_USAGE = 2 };

typedef struct command {
    const char *name;
    unsigned id;
    command_function *function;
    const char *synopsis, *summary;
} command;

static const command commands[] = {
    {"run", FOR_RUN, command_run, "-m MODEL [-p TEXT | -f FILE]", "Streams one reply"},
    {"chat", FOR_CHAT, command_chat, "-m MODEL", "Holds a conversation in the terminal"},
    {"serve", FOR_SERVE, command_serve, "-m MODEL", "Answers OpenAI's and Anthropic's clients"},
    {"embed", FOR_EMBED, command_embed, "-m MODEL [-p TEXT | -f FILE] [--query TEXT]",
     "Prints each line's embedding, or a reranker's score"},
    {"worker", FOR_WORKER, command_worker, "[--host ADDRESS] [-m MODEL]",
     "Runs layers for another machine"},
    {"bench", FOR_BENCH, command_bench, "-m MODEL", "Measures prefill and decode speed"},
    {"logits", FOR_LOGITS, command_logits, "-m MODEL --tokens FILE -o OUT",
     "Writes each position's logits as little-endian f32"},
    {"tokenize", FOR_TOKENIZE, command_tokenize, "-m MODEL [-p TEXT | -f FILE]",
     "Prints a text's token ids"},
    {"template", FOR_TEMPLATE, command_template,
     "(-m MODEL | --chat-template-file FILE) -f REQUEST.json",
     "Prints the prompt that a chat request renders to"},
    {"perplexity", FOR_PERPLEXITY, command_perplexity, "-m MODEL -f FILE",
     "Measures how well a model predicts a text"},
    {"info", FOR_INFO, command_info, "[-m MODEL]",
     "Describes the machine, a model and its memory budget"},
    {"convert", FOR_CONVERT, command_convert, "(FOLDER | IN.gguf) -o OUT.gguf",
     "Turns safetensors into GGUF, or quantizes a model"},
};

static void print_commands(FILE *stream) {
    fputs("usage: infer COMMAND [FLAGS]\n\n", stream);
    for (size_t i = 0; i < LENGTH_OF(commands); i++)
        fprintf(stream, "  %-12s%s\n", commands[i].name, commands[i].summary);
    fputs("\n`infer COMMAND --help` lists a command's flags.\n", stream);
}

static const command *nearest_command(const char *typed) {
    const command *nearest = commands;
    for (const command *c = commands; c < commands + LENGTH_OF(commands); c++)
        if (spelling_distance(typed, strlen(typed), c->name, strlen(c->name)) <
            spelling_distance(typed, strlen(typed), nearest->name, strlen(nearest->name)))
            nearest = c;
    return nearest;
}

// A command that is more than two typos off would be a useless guess, so all are listed instead.
static int refuse_command(const char *typed) {
    const char *nearest = nearest_command(typed)->name;
    if (typed[0] == '-') {
        note("infer: a command comes before the flags, as in `infer run %s ...`", typed);
    } else if (spelling_distance(typed, strlen(typed), nearest, strlen(nearest)) <= 2) {
        note("infer: unknown command '%s'; the nearest is %s", typed, nearest);
    } else {
        note("infer: unknown command '%s'", typed);
        print_commands(stderr);
        return EXIT_USAGE;
    }
    note("See `infer --help`.");
    return EXIT_USAGE;
}

static int finish(bool ok, infer_error *error) {
    if (ok && flush_results(error)) return EXIT_SUCCESS;
    note("infer: %s", error->message);
    return EXIT_FAILURE;
}

static char *fetch_draft(cli_options options, infer_error *error) {
    options.hf_repo = options.draft_repo;
    options.hf_file = NULL;
    char *path = load_fetch(&options, error);
    if (!path) failure_prefix(error, "-hfd, which takes a whole model (-md takes any drafter)");
    return path;
}

// Runs the command, once the files that -hf and -hfd name are there.
static bool perform(const command *c, cli_options *options, infer_error *error) {
    char *model = NULL, *draft = NULL;
    bool ok = true;
    if (options->hf_repo) {
        options->model = model = load_fetch(options, error);
        ok = model != NULL;
    }
    if (ok && options->draft_repo) {
        options->draft_model = draft = fetch_draft(*options, error);
        ok = draft != NULL;
    }
    ok = ok && c->function(options, error);
    free(model);
    free(draft);
    return ok;
}

static int dispatch(const command *c, int argc, char **argv) {
    cli_options options;
    infer_error error;
    int status = EXIT_USAGE;
    const bool is_parsed = flags_parse(&options, c->id, argc, argv, &error);
    if (is_parsed && options.warnings.size) fputs(options.warnings.data, stderr);
    if (!is_parsed) {
        note("infer %s: %s\nSee `infer %s --help`.", c->name, error.message, c->name);
    } else if (options.version) {
        puts("infer " INFER_VERSION);
        status = finish(true, &error);
    } else if (options.help) {
        printf("usage: infer %s %s [FLAGS]\n%s.\n", c->name, c->synopsis, c->summary);
        flags_print_help(c->id);
        status = finish(true, &error);
    } else if (options.list_devices) {
        list_devices();
        status = finish(true, &error);
    } else {
        status = finish(scheduling_apply(&options, &error) && perform(c, &options, &error), &error);
    }
    flags_free(&options);
    return status;
}

// The command that a link with the name of one of llama.cpp's programs stands for, or NULL.
static const command *linked_command(int argc, char **argv) {
    static const char *const links[][2] = {
        {"llama-server", "serve"}, {"llama-cli", "chat"},         {"llama-bench", "bench"},
        {"rpc-server", "worker"},  {"ggml-rpc-server", "worker"},
    };
    static const char *const one_reply[] = {"-st", "--single-turn", "-no-cnv", "--no-conversation"};
    const char *program = disk_base_name(argv[0]);
    size_t size = strlen(program);
    if (string_ends(program, PLATFORM_PROGRAM_ENDING)) size -= strlen(PLATFORM_PROGRAM_ENDING);
    const command *c = NULL;
    for (size_t i = 0; i < LENGTH_OF(links); i++)
        if (size == strlen(links[i][0]) && string_starts(program, links[i][0]))
            c = nearest_command(links[i][1]);
    for (int i = 1; c && c->id == FOR_CHAT && i < argc; i++)
        for (size_t j = 0; j < LENGTH_OF(one_reply); j++)
            if (strcmp(argv[i], one_reply[j]) == 0) c = nearest_command("run");
    return c;
}

static int dispatch_link(const command *c, int argc, char **argv) {
    if (!(c->id & (FOR_RUN | FOR_CHAT))) return dispatch(c, argc - 1, argv + 1);
    // llama-cli reads escapes by default.
    argv[0] = "--escape";
    return dispatch(c, argc, argv);
}

int main(int argc, char **argv) {
    const char *obstacle = platform_start();
    if (obstacle) {
        note("infer: %s", obstacle);
        return EXIT_FAILURE;
    }
    // None of llama.cpp's programs takes a bare word first, so that is still a command.
    const bool has_command = argc > 1 && argv[1][0] != '-';
    const command *linked = argc > 0 && !has_command ? linked_command(argc, argv) : NULL;
    if (linked) return dispatch_link(linked, argc, argv);
    if (argc < 2) {
        print_commands(stderr);
        return EXIT_USAGE;
    }
    const char *name = argv[1];
    if (strcmp(name, "--version") == 0) return dispatch(commands, 1, argv + 1);
    bool wants_help = !strcmp(name, "--help") || !strcmp(name, "-h") || !strcmp(name, "help");
    if (wants_help && argc == 2) {
        print_commands(stdout);
        return finish(true, &(infer_error){0});
    }
    if (wants_help) name = argv[2];
    const command *c = nearest_command(name);
    if (strcmp(name, c->name) == 0)
        return wants_help ? dispatch(c, 1, (char *[]){"--help"}) : dispatch(c, argc - 2, argv + 2);
    return refuse_command(name);
}
