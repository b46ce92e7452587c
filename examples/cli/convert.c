// convert.c: the convert command.
#include "convert/convert.h"
#include "cli/commands.h"
#include "cli/console.h"

bool command_convert(const cli_options *options, infer_error *error) {
    progress_begin("converting", NULL);
    bool ok = convert_folder(options->folder, options->output, options->type, progress_report, NULL,
                             error);
    progress_end();
    if (ok) note("wrote %s", options->output);
    return ok;
}
