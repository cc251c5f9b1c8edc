yoke_library(yoke_supervisor FOLDERS . USES yoke_scheduler yoke_services)
