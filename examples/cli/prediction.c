// prediction.c: the links that --link names, and the table of predicted speeds.
#include "cli/prediction.h"

#include "common/util.h"

#include <stdio.h>
#include <string.h>

// The figures are those reported for TCP on a direct cable, with interrupt coalescing off.
void link_assume(const char *name, infer_model_options *options) {
    static const struct {
        const char *name;
        double round_trip, rate;
    } links[] = {
        {"usb4", 55e-6, 1.1e9},
        {"1gbe", 74e-6, 0.117e9},
        {"2.5gbe", 70e-6, 0.29e9},
        {"10gbe", 50e-6, 1.17e9},
    };
    for (size_t i = 0; name && i < LENGTH_OF(links); i++) {
        if (strcmp(name, links[i].name) != 0) continue;
        options->link_round_trip = links[i].round_trip;
        options->link_rate = links[i].rate;
    }
}

static void print_split(const char *name, const infer_prediction *p, bool is_chosen) {
    if (p->obstacle)
        printf("  %-14s%s\n", name, p->obstacle);
    else
        printf("  %-14s%21.1f%10.1f%s\n", name, p->prefill, p->decode, is_chosen ? "  chosen" : "");
}

void prediction_print(const infer_model_info *info) {
    printf("\npredicted tokens a second     prefill    decode\n");
    bool by_tensors = strcmp(info->split, "tensor") == 0,
         keeps_all = info->nodes[0]->n_layers == info->n_layers;
    print_split("one machine", &info->alone, !by_tensors && keeps_all);
    print_split("layer split", &info->by_layers, !by_tensors && !keeps_all);
    print_split("tensor split", &info->by_tensors, by_tensors);
}
