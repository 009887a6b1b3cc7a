version: 1
disable_existing_loggers: false
root: {level: WARNING, handlers: []}
handlers:
  console: {class: logging.StreamHandler, stream: "ext://sys.stdout"}
loggers:
  sarmtl: {level: INFO, handlers: [console], propagate: false}
