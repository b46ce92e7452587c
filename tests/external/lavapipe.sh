#!/bin/sh
# lavapipe.sh COMMAND...: runs it with the software Vulkan driver of LAVAPIPE_PREFIX, a conda-forge
# environment, and no other. Unlike Debian 12's, that one has cooperative matrices.
driver=$(echo "${LAVAPIPE_PREFIX:?}"/share/vulkan/icd.d/lvp_icd*.json)
export LD_LIBRARY_PATH="$LAVAPIPE_PREFIX/lib" VK_DRIVER_FILES="$driver" VK_ICD_FILENAMES="$driver"
exec "$@"
