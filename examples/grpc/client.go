// A client with nothing but tensord.proto. docs/protocol.md says how to run it.
//
//	go run client.go SOCKET
package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"log"
	"os"
	"syscall"
	"time"
	"unsafe"

	"google.golang.org/grpc"

	pb "tensord/v1"
)

const name = "from-go"

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func check(err error) { must(0, err) }

func number(value float64) []*pb.Operand {
	scalar := &pb.Scalar{Value: &pb.Scalar_DoubleValue{DoubleValue: value}}
	return []*pb.Operand{{Value: &pb.Operand_Scalar{Scalar: scalar}}}
}

func encode(values ...float32) []byte {
	var data bytes.Buffer
	check(binary.Write(&data, binary.LittleEndian, values))
	return data.Bytes()
}

func decode(data []byte) []float32 {
	values := make([]float32, len(data)/4)
	check(binary.Read(bytes.NewReader(data), binary.LittleEndian, values))
	return values
}

// write sends the values in two chunks, and returns the new version.
func write(ctx context.Context, daemon pb.TensorServiceClient, values []float32) uint64 {
	data := bytes.NewBuffer(encode(values...))
	stream := must(daemon.Write(ctx))
	// If a Send fails, CloseAndRecv says why.
	_ = stream.Send(&pb.WriteRequest{Name: name, Data: data.Next(data.Len() / 2)})
	_ = stream.Send(&pb.WriteRequest{Data: data.Bytes()})
	return must(stream.CloseAndRecv()).Version
}

// join adds the parts to the data of their fields. A large field comes in several.
func join(fields map[string][]byte, parts []*pb.FieldValues) {
	for _, part := range parts {
		fields[part.Key] = append(fields[part.Key], part.Data...)
	}
}

// read returns a table's fields by their keys, or a tensor's data under "".
func read(ctx context.Context, daemon pb.TensorServiceClient, request *pb.ReadRequest) map[string][]byte {
	fields := map[string][]byte{}
	stream := must(daemon.Read(ctx, request))
	for chunk, err := stream.Recv(); err != io.EOF; chunk, err = stream.Recv() {
		fields[""] = append(fields[""], must(chunk, err).Data...)
		join(fields, chunk.Fields)
	}
	return fields
}

// members returns a tensor's one member, or those of a bundle of any size.
func members(ctx context.Context, daemon pb.TensorServiceClient) (all []*pb.Member) {
	for request := (&pb.OpenRequest{Name: name, Paged: true}); ; {
		page := must(daemon.Open(ctx, request))
		all = append(all, page.Entry.Contents.Members...)
		if page.NextPageToken == "" {
			return all
		}
		request.PageToken = page.NextPageToken
	}
}

// attach maps the first elements of a contiguous float32 tensor, with no copy.
func attach(entry *pb.Entry, count int) []float32 {
	file := must(os.OpenFile("/dev/shm"+entry.Segment.ShmName, os.O_RDWR, 0))
	defer file.Close()
	size := int(must(file.Stat()).Size())
	memory := must(syscall.Mmap(int(file.Fd()), 0, size, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_SHARED))
	return unsafe.Slice((*float32)(unsafe.Pointer(&memory[entry.Contents.Members[0].ShmOffset])), count)
}

// rows stores a matrix with one call, and reads two of its rows with another.
func rows(ctx context.Context, daemon pb.TensorServiceClient) {
	must(daemon.Put(ctx, &pb.PutRequest{Name: "go/matrix", Shape: []int64{3, 2}, Data: encode(0, 1, 2, 3, 4, 5), Overwrite: true}))
	picked := read(ctx, daemon, &pb.ReadRequest{Name: "go/matrix", Rows: &pb.Indices{Values: []int64{2, 0}}})
	fmt.Println("rows:", decode(picked[""]))
}

// table appends two rows to a dataset, and reads the last.
func table(ctx context.Context, daemon pb.TensorServiceClient) {
	must(daemon.CreateTable(ctx, &pb.CreateTableRequest{Name: "go/docs", Table: &pb.Table{Fields: []*pb.TableField{
		{Key: "score", Kind: pb.FieldKind_FIELD_KIND_FIXED, Dtype: pb.DType_D_TYPE_FLOAT32},
		{Key: "text", Kind: pb.FieldKind_FIELD_KIND_TEXT, Dtype: pb.DType_D_TYPE_UINT8},
	}}}))
	must(daemon.Append(ctx, &pb.AppendRequest{Name: "go/docs", Fields: []*pb.FieldValues{
		{Key: "score", Shape: []int64{2}, Data: encode(0.25, 0.75)},
		{Key: "text", Shape: []int64{11}, Data: []byte("firstsecond"), Lengths: []int64{5, 6}},
	}}))
	last := read(ctx, daemon, &pb.ReadRequest{Name: "go/docs", Rows: &pb.Indices{Values: []int64{-1}}})
	fmt.Println("row:", string(last["text"]), decode(last["score"]))
}

// jobs sends two messages, and works through them. If this process died before it acknowledged one,
// another receiver would get that.
func jobs(ctx context.Context, daemon pb.TensorServiceClient) {
	must(daemon.CreateChannel(ctx, &pb.CreateChannelRequest{Name: "go/jobs", Capacity: 1 << 20}))
	for job := 0; job < 2; job++ {
		input := &pb.FieldValues{Key: "input", Dtype: pb.DType_D_TYPE_FLOAT32, Shape: []int64{2}, Data: encode(float32(job), 7)}
		must(daemon.Send(ctx, &pb.SendRequest{Name: "go/jobs", Message: &pb.ChannelMessage{Fields: []*pb.FieldValues{input}}, Close: job == 1}))
	}

	stream := must(daemon.Receive(ctx))
	// If a Send fails, Recv says why.
	_ = stream.Send(&pb.ReceiveRequest{Name: "go/jobs"})
	fields := map[string][]byte{}
	for response, err := stream.Recv(); err != io.EOF; response, err = stream.Recv() {
		if join(fields, must(response, err).Message.Fields); response.More {
			continue
		}
		fmt.Printf("job %d: %v\n", response.Sequence, decode(fields["input"]))
		fields = map[string][]byte{}
		_ = stream.Send(&pb.ReceiveRequest{Verdict: &pb.ReceiveRequest_Acknowledge{Acknowledge: response.Sequence}})
	}
	must(daemon.Delete(ctx, &pb.DeleteRequest{Name: "go/jobs"}))
}

func main() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	connection := must(grpc.Dial("unix://"+os.Args[1], grpc.WithInsecure()))
	defer connection.Close()
	daemon := pb.NewTensorServiceClient(connection)

	events := must(daemon.Watch(ctx, &pb.WatchRequest{Prefix: name}))
	must(events.Recv()) // From here on, no change is missed.
	entry := must(daemon.Create(ctx, &pb.CreateRequest{Name: name, Shape: []int64{2, 3}})).Entry
	for seen := false; !seen; {
		for _, event := range must(events.Recv()).Events {
			fmt.Println("watched:", event.Type, event.Name)
			seen = true
		}
	}

	version := write(ctx, daemon, []float32{0, 1, 2, 3, 4, 5})
	must(daemon.Apply(ctx, &pb.ApplyRequest{Name: name, Op: pb.Op_OP_MUL, Operands: number(2), IfVersion: &version}))
	fmt.Println("through gRPC:", decode(read(ctx, daemon, &pb.ReadRequest{Name: name})[""]))
	fmt.Println("shape:", members(ctx, daemon)[0].Shape)

	// If this process died before Unlock, the lock would be revoked and the tensor torn.
	view := attach(entry, 6)
	token := must(must(daemon.Lock(ctx, &pb.LockRequest{Write: []string{name}})).Recv()).LockToken
	view[0] = 42
	must(daemon.Apply(ctx, &pb.ApplyRequest{Name: name, Op: pb.Op_OP_ADD, Operands: number(1), LockToken: token}))
	fmt.Println("through mmap:", view)
	must(daemon.Unlock(ctx, &pb.UnlockRequest{LockToken: token}))

	fmt.Println("version:", must(daemon.Wait(ctx, &pb.WaitRequest{Name: name, NewerThan: &version})).Version)
	must(daemon.Delete(ctx, &pb.DeleteRequest{Name: name}))

	rows(ctx, daemon)
	table(ctx, daemon)
	jobs(ctx, daemon)
}
