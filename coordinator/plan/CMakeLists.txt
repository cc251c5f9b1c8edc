yoke_library(yoke_plan FOLDERS . USES yoke_architectures yoke_topology)
