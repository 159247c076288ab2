package main

func Example() {
	main()
	// Output: [20.0 32.0]
}
