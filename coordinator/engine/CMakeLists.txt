yoke_library(yoke_engine FOLDERS . USES yoke_model_files yoke_scheduler yoke_supervisor)
