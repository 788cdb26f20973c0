# For `buf lint`. The files beside this one are private to the library.
version: v2
lint:
  use: [STANDARD, COMMENT_ENUM, COMMENT_RPC, COMMENT_SERVICE]
  ignore: [packed_entry.proto, reference.proto, rich_status.proto]
