yoke_library(yoke_plan FOLDERS . USES yoke_scheduler yoke_topology)
