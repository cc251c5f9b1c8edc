yoke_library(yoke_engine FOLDERS . USES yoke_scheduler yoke_supervisor)
