# For `buf lint`. The files beside this one are private to the library.
version: v2
lint:
  use: [STANDARD, COMMENT_ENUM, COMMENT_RPC, COMMENT_SERVICE]
  ignore: [reference.proto, rich_status.proto]
