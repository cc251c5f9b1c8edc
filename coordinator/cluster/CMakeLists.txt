yoke_library(yoke_cluster FOLDERS . USES yoke_api yoke_plan yoke_supervisor)
