yoke_library(yoke_memory FOLDERS . USES yoke_topology)
