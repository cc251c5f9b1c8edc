yoke_library(yoke_scheduler FOLDERS . USES yoke_base yoke_messages)
