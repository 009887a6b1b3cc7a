"""Define the names of the files and directories that commands write."""

CONFIG = "config.yaml"
MODEL = "model.ckpt"
RESULTS = "results.json"  # This file marks a run as finished.
PREDICTIONS = "predictions.csv"
SPLIT = "split.csv"
GALLERY = "gallery.npz"
AUDIT = "audit.json"
REPORT = "report.html"
TRAINING_STATE = "last.ckpt"
ERROR = "error.txt"
LOG = "train.log"
TENSORBOARD = "tensorboard"
FIGURES = "figures"
LEFT_OUT = "left_out.csv"  # The excluded files, each with its reason.
MODEL_LABELS = "model_labels.csv"  # The pseudo-labels of the unlabelled chips.
FORMAT_1_REPORTS = "format-1"  # The backup directory for the reports of a format-1 run.
SWEEP_CONFIG = "multirun.yaml"
FAILURES = "failures.csv"
DETECTIONS = "detections.csv"
DETECTIONS_GEOJSON = "detections.geojson"
MASKS = "masks"
OVERLAYS = "overlays"

TRAINING_FILES = (CONFIG, LOG, TENSORBOARD, TRAINING_STATE, MODEL)
SCORE_FILES = (PREDICTIONS, SPLIT, GALLERY, LEFT_OUT, MODEL_LABELS)
REPORT_FILES = (AUDIT, REPORT, FIGURES)
RUN_FILES = (*TRAINING_FILES, *SCORE_FILES, *REPORT_FILES, RESULTS, ERROR, FORMAT_1_REPORTS)
PREDICT_FILES = (PREDICTIONS, FAILURES, MASKS, OVERLAYS)
DETECT_FILES = (DETECTIONS, DETECTIONS_GEOJSON, FAILURES, MASKS, OVERLAYS)
