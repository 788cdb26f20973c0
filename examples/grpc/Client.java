// A client with nothing but tensord.proto, which never maps memory and so may be on any machine. It
// keeps a dataset in a table, and works through a queue of jobs. docs/protocol.md says how to run it.
//
//   java Client.java HOST:PORT TOKEN_FILE
import com.google.protobuf.ByteString;
import io.grpc.ManagedChannel;
import io.grpc.Metadata;
import io.grpc.netty.NettyChannelBuilder;
import io.grpc.stub.MetadataUtils;
import io.grpc.stub.StreamObserver;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import tensord.v1.*;

public class Client {
  static ByteString bytes(float... values) {
    var buffer = ByteBuffer.allocate(4 * values.length).order(ByteOrder.LITTLE_ENDIAN);
    buffer.asFloatBuffer().put(values);
    return ByteString.copyFrom(buffer);
  }

  static String floats(ByteString data) {
    var values = new float[data.size() / 4];
    data.asReadOnlyByteBuffer().order(ByteOrder.LITTLE_ENDIAN).asFloatBuffer().get(values);
    return Arrays.toString(values);
  }

  /** A large field comes in several parts. */
  static Map<String, FieldValues> join(List<FieldValues> parts) {
    var fields = new LinkedHashMap<String, FieldValues>();
    for (var part : parts) {
      fields.merge(part.getKey(), part, (head, next) -> head.toBuilder()
          .setData(head.getData().concat(next.getData()))
          .addAllLengths(next.getLengthsList())
          .build());
    }
    return fields;
  }

  static void tensors(TensorServiceGrpc.TensorServiceBlockingStub daemon) {
    daemon.put(PutRequest.newBuilder().setName("java/matrix").addShape(3).addShape(2)
        .setData(bytes(0, 1, 2, 3, 4, 5)).setOverwrite(true).build());
    var rows = Indices.newBuilder().addValues(2).addValues(0);
    var data = new ArrayList<ByteString>();
    daemon.read(ReadRequest.newBuilder().setName("java/matrix").setRows(rows).build())
        .forEachRemaining(response -> data.add(response.getData()));
    System.out.println("rows: " + floats(ByteString.copyFrom(data)));
  }

  static void tables(TensorServiceGrpc.TensorServiceBlockingStub daemon) {
    var table = Table.newBuilder()
        .addFields(TableField.newBuilder().setKey("embedding").setKind(FieldKind.FIELD_KIND_FIXED)
            .setDtype(DType.D_TYPE_FLOAT32).addShape(2))
        .addFields(TableField.newBuilder().setKey("text").setKind(FieldKind.FIELD_KIND_TEXT)
            .setDtype(DType.D_TYPE_UINT8));
    daemon.createTable(CreateTableRequest.newBuilder().setName("java/docs").setTable(table).build());

    var texts = FieldValues.newBuilder().setKey("text");
    for (var text : List.of("first", "second")) {
      var utf8 = ByteString.copyFromUtf8(text);
      texts.setData(texts.getData().concat(utf8)).addLengths(utf8.size());
    }
    long first = daemon.append(AppendRequest.newBuilder().setName("java/docs")
        .addFields(FieldValues.newBuilder().setKey("embedding").addShape(2).addShape(2)
            .setData(bytes(1, 0, 0.5f, 0.5f)))
        .addFields(texts.addShape(texts.getData().size()))
        .build()).getFirst();

    var parts = new ArrayList<FieldValues>();
    var second = Indices.newBuilder().addValues(first + 1);
    daemon.read(ReadRequest.newBuilder().setName("java/docs").setRows(second).build())
        .forEachRemaining(response -> parts.addAll(response.getFieldsList()));
    var row = join(parts);
    System.out.println("row: " + row.get("text").getData().toStringUtf8() + " "
        + floats(row.get("embedding").getData()));
  }

  /** Acknowledges each job once it is done. If this process dies first, another worker gets it. */
  static class Worker implements StreamObserver<ReceiveResponse> {
    final CompletableFuture<Void> done = new CompletableFuture<>();
    final List<FieldValues> parts = new ArrayList<>();
    StreamObserver<ReceiveRequest> requests;

    @Override
    public void onNext(ReceiveResponse response) {
      parts.addAll(response.getMessage().getFieldsList());
      if (response.getMore()) return;
      long job = response.getSequence();
      System.out.println("job " + job + ": " + floats(join(parts).get("input").getData()));
      parts.clear();
      request(ReceiveRequest.newBuilder().setAcknowledge(job));
    }

    @Override
    public void onError(Throwable error) {
      done.completeExceptionally(error);
    }

    @Override
    public void onCompleted() { // The channel is closed, and has no job left.
      done.complete(null);
    }

    synchronized void request(ReceiveRequest.Builder request) {
      requests.onNext(request.build());
    }
  }

  static void channels(TensorServiceGrpc.TensorServiceBlockingStub daemon) throws Exception {
    var input = Member.newBuilder().setKey("input").setDtype(DType.D_TYPE_FLOAT32).addShape(2);
    daemon.createChannel(CreateChannelRequest.newBuilder().setName("java/jobs").addFields(input).build());
    var worker = new Worker();
    worker.requests = TensorServiceGrpc.newStub(daemon.getChannel()).receive(worker);
    worker.request(ReceiveRequest.newBuilder().setName("java/jobs"));
    for (int job = 0; job < 2; job++) {
      var message = ChannelMessage.newBuilder()
          .addFields(FieldValues.newBuilder().setKey("input").addShape(2).setData(bytes(job, 7)));
      daemon.send(SendRequest.newBuilder().setName("java/jobs").setMessage(message)
          .setClose(job == 1).build());
    }
    worker.done.get();
    daemon.delete(DeleteRequest.newBuilder().setName("java/jobs").build());
  }

  public static void main(String[] arguments) throws Exception {
    var token = new Metadata();
    token.put(Metadata.Key.of("authorization", Metadata.ASCII_STRING_MARSHALLER),
        "Bearer " + Files.readString(Path.of(arguments[1])).strip());
    // The daemon serves plain text only on loopback. Elsewhere, give an sslContext instead.
    ManagedChannel connection = NettyChannelBuilder.forTarget(arguments[0]).usePlaintext()
        .intercept(MetadataUtils.newAttachHeadersInterceptor(token)).build();
    try {
      var daemon = TensorServiceGrpc.newBlockingStub(connection);
      tensors(daemon);
      tables(daemon);
      channels(daemon);
    } finally {
      connection.shutdownNow();
    }
  }
}
