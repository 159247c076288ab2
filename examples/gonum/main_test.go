package main

func Example() {
	main()
	// Output: [2.00 -3.00 0.50]
}
