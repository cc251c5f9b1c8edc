yoke_library(yoke_doctor FOLDERS . USES yoke_plan yoke_supervisor)
