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

// write sends the values in two chunks, and returns the new version.
func write(ctx context.Context, daemon pb.TensorServiceClient, values []float32) uint64 {
	var data bytes.Buffer
	check(binary.Write(&data, binary.LittleEndian, values))
	stream := must(daemon.Write(ctx))
	// If a Send fails, CloseAndRecv says why.
	_ = stream.Send(&pb.WriteRequest{Name: name, Data: data.Next(data.Len() / 2)})
	_ = stream.Send(&pb.WriteRequest{Data: data.Bytes()})
	return must(stream.CloseAndRecv()).Version
}

func read(ctx context.Context, daemon pb.TensorServiceClient) []float32 {
	var data bytes.Buffer
	stream := must(daemon.Read(ctx, &pb.ReadRequest{Name: name}))
	for chunk, err := stream.Recv(); err != io.EOF; chunk, err = stream.Recv() {
		data.Write(must(chunk, err).Data)
	}
	values := make([]float32, data.Len()/4)
	check(binary.Read(&data, binary.LittleEndian, values))
	return values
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
	fmt.Println("through gRPC:", read(ctx, daemon))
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
}
