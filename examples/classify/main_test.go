package main

func Example() {
	main()
	// Output: [0, 0, 1, 1, 0] <nil>
}
